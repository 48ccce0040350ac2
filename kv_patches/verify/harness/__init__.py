"""Real engine classes with scripted hardware, models and peers. The tests use them too."""

"""Real workers and connectors, for what each rank reports. Models, devices and peers are scripted."""

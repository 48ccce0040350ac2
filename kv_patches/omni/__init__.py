"""Transfers between the stages of a vllm-omni pipeline."""

"""Connects the planner to vllm-ascend's `MooncakeConnectorV1`, on the decode side."""

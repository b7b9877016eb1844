"""Runs vLLM's CUDA wheel on a CPU, with none of its compiled code.

vLLM finds this platform when the folder above is on PYTHONPATH.
"""


def find():
    return "simulated_platform.platform.SimulatedPlatform"

collect_ignore = ["jobs.py", "simulation.py"]  # they run in a process of their own

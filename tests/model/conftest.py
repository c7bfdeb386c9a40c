import os

# torch's idle threads spin by default, and take the few processors from the threads that have work.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

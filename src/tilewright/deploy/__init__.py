"""What leaves Python: a Plan as native entry points, in object files and shared libraries."""

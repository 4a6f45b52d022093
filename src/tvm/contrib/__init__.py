"""Tools around the compiler, and vendors' libraries."""

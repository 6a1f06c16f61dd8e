"""The programs of the speed sweep, and how they are timed."""

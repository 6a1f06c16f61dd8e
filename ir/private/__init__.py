"""The private names of torch that Sferic uses, by subject. No other file names one."""

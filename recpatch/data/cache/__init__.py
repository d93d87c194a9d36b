"""How prepared data is stored: its keys, files and checksums, and the jobs that write them."""

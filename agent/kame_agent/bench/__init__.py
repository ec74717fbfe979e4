"""What `kame bench` measures."""

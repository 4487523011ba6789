"""What a checkpoint holds, and how a run is taken up from one."""

"""Independent random streams for each task, epoch, rank, worker and thread."""

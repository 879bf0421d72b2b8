"""Dense layers that are split by columns and rows, and Krizhevsky's hybrid."""

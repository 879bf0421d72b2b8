"""The loop in which every worker runs the body for each batch, and the script steps."""

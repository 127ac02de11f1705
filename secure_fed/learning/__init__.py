"""Networks, losses and training that the sites and the coordinator share."""

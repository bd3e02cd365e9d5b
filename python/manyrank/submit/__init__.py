"""`manyrank submit`: reading a cluster's job file, and playing the cluster's commands."""

"""Writers of the output files of the command."""

"""The command line: argument parsing, terminal output and process-wide tuning."""

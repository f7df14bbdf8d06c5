"""The function behind each subcommand. `mp_polarmask` imports them on first use."""

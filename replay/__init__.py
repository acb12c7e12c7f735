"""Replays public traffic through Corral's scheduler and three baselines, on modelled machines."""

"""Diplomacy: game files, orders, features, scores and bots."""

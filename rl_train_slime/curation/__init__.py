"""Judges and arranges training rows before they cost GPU time: the audit and the curriculum."""

"""Alerts to a chat room, or to anything else that takes Slack's JSON."""

"""Chats: their formats, the chat template, and the loss mask."""

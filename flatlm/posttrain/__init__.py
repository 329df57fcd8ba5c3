"""The post-training extension: chats, rollouts, tools, teachers and LoRA. objectives.py and rewards.py belong to it."""

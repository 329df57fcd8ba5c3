"""What the objectives run on: running means, rollouts with their tools and rewards, and a teacher."""

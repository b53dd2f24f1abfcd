"""Everything that needs a GPU, in stages that suit a short time on one."""

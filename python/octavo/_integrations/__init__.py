"""What plugs Octavo into other projects. Each module imports its project, and nothing else does."""

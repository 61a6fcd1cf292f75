"""Installing plugins and skills: stage, ask the policy and `before_install`, and only then build or import."""

# Countdown, on generated problems. For a file, set custom_envs.Countdown.env_config.path.
defaults: [base]
tasks: [Countdown]

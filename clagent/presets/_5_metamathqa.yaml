# MetaMathQA, from the Hub (extras hub and math). For a file, set custom_envs.MetaMathQA.env_config.path.
defaults: [base]
tasks: [MetaMathQA]

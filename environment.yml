# A GPU host with every back end. In a clone: conda env create --file environment.yml
name: clagent
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - git
  - make
  - lean4=4.33.0
  - pip:
      - torch==2.13.0
      - --editable .[bench,dev,reasoning-gym,verl,vllm]
      - rllm @ git+https://github.com/rllm-org/rllm@9beb6e0f676a46d38858991fd79ac5f8e0b16d4c

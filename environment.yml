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
      - vllm==0.31.0
      # Strands needs a part of OpenTelemetry that trails the rest. Without these two, pip searches at length.
      - opentelemetry-sdk==1.45.2
      - opentelemetry-exporter-otlp==1.45.2
      - --editable .[bench,dev,reasoning-gym,verl,vllm]
      - rllm @ git+https://github.com/rllm-org/rllm@9beb6e0f676a46d38858991fd79ac5f8e0b16d4c

# The development environment: `make env` builds it in .conda/ and installs the project into it.
name: lidarseg
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - setuptools>=77
  - click>=8.4
  - laspy>=2.7
  - lazrs-python>=0.8
  - matplotlib-base>=3.8
  - numba>=0.61
  - numpy>=2
  - pillow>=10.1
  - pyproj>=3.6
  - pytorch>=2.9
  - rich>=13
  - safetensors>=0.4
  - jinja2>=3.1
  - pyogrio>=0.10
  - rasterio>=1.4
  - scipy>=1.14
  - shapely>=2.1
  # Optional for users: PDAL pipelines and formats, and clusters.
  - python-pdal>=3.5
  - libpdal-e57
  - distributed>=2025.1
  # Checks
  - mypy=1.20
  - pytest
  - pytest-xdist
  - ruff=0.16
  - pip:
      - import-linter>=2.5

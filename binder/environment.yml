name: mpnb
channels:
  - conda-forge
  - nodefaults
dependencies:
  # The first Python that does not fork on Linux, so readers' own cells fail without mpnb too.
  - python=3.14
  - pytorch-cpu=2.10
  - jupyterlab>=4.1,<5
  - matplotlib-base
  - scikit-learn
  # What mpnb needs to build and run, so that postBuild downloads nothing.
  - anywidget
  - cloudpickle
  - hatchling
  - ipykernel
  - ipywidgets
  - nbformat
  - pip
  - psutil
  - threadpoolctl

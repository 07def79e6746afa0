- id: mpnb-check
  name: mpnb check
  description: Finds what in a notebook will break on Windows, macOS or Python 3.14.
  entry: mpnb check
  language: python
  files: \.ipynb$

"""The kernel's side of the dashboard and the sidebar.

commands   all that a front end can ask for
control    answers those commands on the control channel, which a running cell does not block
feed       pushes snapshots to a widget that cannot reach the control channel
widget     the dashboard
static/    the widget's front end, built from labextension/

Nothing is imported here: loading the extension must not wait for ipywidgets.
"""

"""What panes are built from: lines of text, tables, boxes and colours."""

"""The Processes pane."""

from skyrl_verifiers.cli.terminal import Terminal


def test_a_models_text_cannot_drive_the_terminal(capfd):
    Terminal().result("[bold]hi[/] \x1b]0;title\x07 \x9b2J \u202eevil :smile:")
    assert capfd.readouterr().out == "[bold]hi[/] \\x1b]0;title\\x07 \\x9b2J \\u202eevil :smile:\n"

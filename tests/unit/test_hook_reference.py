import runpy

from hwqat.backend.facade import HOOKS


def test_the_hook_reference_is_current(request):
    docs = request.config.rootpath / "docs"
    page = runpy.run_path(str(docs / "make_hooks.py"))["page"]()
    assert all(f"### `{hook}`" in page for hook in HOOKS)
    assert (docs / "hooks.md").read_text() == page, "Run: python docs/make_hooks.py"

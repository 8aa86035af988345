"""Moves a transformers model onto gdn_ops. It needs this package's `transformers` extra."""

try:
    from gdn_ops.adapters.transformers._export import export_for_generation
    from gdn_ops.adapters.transformers._patch import Report, patch, report, unpatch
except ImportError as error:
    error.add_note(
        "This needs transformers 5.17 or later, which the 'transformers' extra installs."
    )
    raise

__all__ = ["Report", "export_for_generation", "patch", "report", "unpatch"]

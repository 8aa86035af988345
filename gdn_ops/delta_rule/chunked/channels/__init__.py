"""The chunked kernels for a gate on each key channel (KDA). They share the scalar gate's scans."""

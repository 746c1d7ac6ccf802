"""Writes minimal PDFs from raw objects, so that a test controls their exact contents."""

FONT = "/Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >>"


def build_stream(content, entries=""):
    return f"<< {entries} /Length {len(content)} >>\nstream\n{content}\nendstream"


def build_spot_colour(name, cmyk):
    function = f"<< /FunctionType 2 /Domain [0 1] /C0 [0 0 0 0] /C1 [{cmyk}] /N 1 >>"
    return f"[/Separation /{name} /DeviceCMYK {function}]"


def write_pdf(path, contents, resources="", catalog="", extra=(), size_pt=(144, 72), page=""):
    """Write one page per content stream. `extra` objects are numbered from 3. `page` adds page entries."""
    first_page_object = 3 + len(extra)
    kids = " ".join(f"{first_page_object + 2 * index} 0 R" for index in range(len(contents)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Count {len(contents)} /Kids [{kids}] >>",
        *extra,
    ]
    for content in contents:
        objects.append(
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 {size_pt[0]} {size_pt[1]}] "
            f"{page} /Resources << {FONT} {resources} >> /Contents {len(objects) + 2} 0 R >>"
        )
        objects.append(build_stream(content))
    body = bytearray(b"%PDF-1.6\n")
    offsets = []
    for number, text in enumerate(objects, 1):
        offsets.append(len(body))
        body += f"{number} 0 obj\n{text}\nendobj\n".encode()
    xref_table = "".join(f"{offset:010} 00000 n \n" for offset in offsets)
    object_count = len(objects) + 1
    trailer = f"trailer\n<< /Size {object_count} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF\n"
    path.write_bytes(body + f"xref\n0 {object_count}\n0000000000 65535 f \n{xref_table}{trailer}".encode())
    return path

def measure(row):
    return {"words": len((row["rewrite"] or row["caption"]).split())}


def version(row):
    return "1.10"

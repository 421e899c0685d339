def damage(originals, chance):
    """Restores a share's files, and then damages one of them. `originals` has their contents by path."""
    victim = chance.choice(list(originals))
    for path, original in originals.items():
        content = bytearray(original)
        if path == victim and chance.random() < 0.15:
            del content[chance.randrange(len(content)) :]
        elif path == victim:
            for _ in range(chance.choice((1, 2, 8, 200))):
                at = chance.randrange(min(len(content), chance.choice((16, 256, 1600))))
                content[at] = chance.choice((0, 1, 0xFF, chance.randrange(256)))
        path.unlink()
        path.write_bytes(content)

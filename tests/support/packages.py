"""Package lists for a job: a requirements file, or a folder laid out as a virtual environment."""


def write_requirements(folder, *pins):
    (folder / "requirements.txt").write_text("".join(f"{pin}\n" for pin in pins))
    return folder / "requirements.txt"


def write_environment(folder, packages, python="3.11.7", files=None):
    """`packages` maps "name==version" to what it requires. Gives the interpreter, which cannot be started."""
    site = folder / "lib" / f"python{python.rpartition('.')[0]}" / "site-packages"
    for pin, requires in packages.items():
        name, version = pin.split("==")
        info = site / f"{name.replace('-', '_')}-{version}.dist-info"
        info.mkdir(parents=True)
        lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {need}" for need in requires)]
        (info / "METADATA").write_text("\n".join(lines) + "\n")
    for name, content in (files or {}).items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(content)
    (folder / "pyvenv.cfg").write_text(f"version = {python}\n")
    (folder / "bin").mkdir()
    (folder / "bin" / "python").touch(0o755)
    return folder / "bin" / "python"

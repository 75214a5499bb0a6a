import os
import subprocess
import sys
from pathlib import Path

TOP = Path.cwd().parent


def show():
    files = sorted(Path(top, name) for top, folders, names in os.walk(TOP) for name in names + folders)
    print([(str(path), path.is_file() and path.read_bytes()[:40]) for path in files if path.suffix != ".tar"])


def run(command, **options):
    print(subprocess.run(command, shell=isinstance(command, str), check=True, capture_output=True, **options).stdout)
    show()


Path("from python.txt").write_text("python\n")
run("echo more >> log.txt && cat log.txt 'from python.txt'")
run(["cp", "out/best.pt", "out/model.safetensors"])
run(["mkdir", "-p", "new/deep/er", f"{TOP}/home/made/here"])
run(f'echo "{TOP}/home" > {TOP}/elsewhere/data.csv; echo x > ~/runs/last.pt; : > "$HOME/runs/a b"')
run("echo linked >> data/data.csv; cat latest/state.json")
run("echo tee | tee -a log.txt; cp -r out copy; mv copy/checkpoint-0 moved; touch moved/done")
run("pwd > out/where.txt")
run("tar cf out.tar out && tar tf out.tar | sort")
run(["bash", "-c", "cd out && for f in *.pt; do mv $f $f.old; done"])
run("echo here > deep/weights.bin", cwd="out/checkpoint-0")
run("cat > notes.txt <<END\nit's (a) document\nEND")
run([sys.executable, "-c", "open('log.txt', 'a').write('bare environment')"], env={})
Path("made.py").write_text("import os; print(os.getcwd(), __file__); open('log.txt', 'w').write('child')")
run(f"{sys.executable} -B made.py > child.txt")
Path("clean.sh").write_text("#!/bin/sh\nrm -r out/checkpoint-0/deep\necho cleaned >> notes.txt\n")
os.chmod("clean.sh", 0o755)
run(["./clean.sh"])
print(os.system("rm -rf out/checkpoint-* ../home/runs/*.pt"), os.system("exit 3"), os.popen("ls out").read())
run("rm *.txt; find . -name '*.old' -delete")
run(["rm", "-r", str(TOP / "project/out")])

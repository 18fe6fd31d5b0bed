"""Takes the README's picture: ``review`` on its paragraphs. A rule on words gives the verdicts."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[1]
IS_SOUGHT = re.compile("climate|greenhouse|carbon|warming|clean(er)? energy|renewable|solar", re.I)
VERDICTS = 60

if __name__ == "__main__":
    readme = (ROOT / "README.md").read_text().replace("\\\n", "")
    prepare = re.search(r'^\$ python -c "(.*)"', readme, re.MULTILINE)[1]
    arguments = ["--data.path=paragraphs.csv", "--data.bag=year", "--out=run", "--port=0"]
    arguments += ["--model.description", re.search(r'--model.description "(.*?)"', readme)[1]]
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        subprocess.run([sys.executable, "-c", prepare], cwd=folder, check=True)
        command = [sys.executable, "-m", "lightning_mil", "review", *arguments]
        server = subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1100, "height": 560})
            page.goto(re.search(r"http://\S+", server.stdout.readline())[0])
            for n in range(VERDICTS + 1):
                expect(page.locator("#counts")).to_contain_text(f"{n} verdicts", timeout=60_000)
                if n % 10 == 0:
                    expect(page.locator("#learning")).to_be_hidden(timeout=60_000)
                if n < VERDICTS:
                    page.keyboard.press("y" if IS_SOUGHT.search(page.inner_text("#text")) else "n")
            page.screenshot(path=ROOT / "docs/review.png")
        finally:
            server.kill()

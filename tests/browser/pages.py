"""Parts of the dashboard that several tests reach for."""

PHONE = {"width": 390, "has_touch": True, "is_mobile": True}


def figure(page, label):
    return page.locator("#figures > div").filter(has_text=label).locator(".figure")


def worker_row(page, id):
    return page.locator(f'#workers details[data-key="{id}"]')


async def try_prompt(page, text):
    await page.get_by_label("Prompt", exact=True).fill(text)
    await page.keyboard.press("Control+Enter")

// The chat lasts as long as the browser's tab.

const NAME = "warmstate-chat";

export function load() {
  try {
    return JSON.parse(sessionStorage.getItem(NAME)) ?? {};
  } catch {
    return {}; // A browser that blocks cookies blocks this too.
  }
}

// Returns whether the turns were stored. Where room is short, they matter more than the draft and the settings.
export function save({draft, settings, ...turns}) {
  return [{...turns, settings, draft}, {...turns, settings}, turns].some(each => {
    try {
      sessionStorage.setItem(NAME, JSON.stringify(each));
      return true;
    } catch {
      return false;
    }
  });
}

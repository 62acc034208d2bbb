// Two panes of saved answers. Text enters the page through textContent and Option alone, so none of it is markup.
"use strict";

(() => {
  if (!report.shelves.length) return;
  const GROUPS_AT_A_TIME = 4;
  const ALL = "";
  const [split, status, search, groups, more] = ["split", "status", "search", "groups", "more"].map((id) =>
    document.getElementById(id),
  );
  const panes = [...document.querySelectorAll(".pane")].map((pane) => ({
    run: pane.querySelector(".run"),
    step: pane.querySelector(".step"),
    count: pane.querySelector("output"),
  }));
  let rowsShown = GROUPS_AT_A_TIME;

  function element(tag, className, content) {
    const made = document.createElement(tag);
    made.className = className;
    if (Array.isArray(content)) made.append(...content.filter(Boolean));
    else made.textContent = content;
    return made;
  }

  function coloured(made, colour) {
    made.style.setProperty("--colour", colour);
    return made;
  }

  const offer = (select, choices) => select.replaceChildren(...choices.map(([value, text]) => new Option(text, value)));
  const shelvesOfSplit = () => report.shelves.filter((shelf) => shelf.split === split.value);
  const shelfOf = (pane) => shelvesOfSplit().find((shelf) => shelf.run === Number(pane.run.value));
  const figure = (value, sign = "auto") => value.toLocaleString("en", { maximumFractionDigits: 3, signDisplay: sign });
  const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;

  // The panes start as before and after.
  function offerSteps(pane) {
    const steps = Object.keys(shelfOf(pane).steps);
    const wanted = pane.step.value;
    offer(pane.step, [...steps.map((step) => [step, step]), [ALL, "all"]]);
    pane.step.value = steps.includes(wanted) ? wanted : steps.at(pane === panes[0] ? 0 : -1);
  }

  function offerRuns() {
    const shelves = shelvesOfSplit();
    for (const pane of panes) {
      offer(pane.run, shelves.map((shelf) => [shelf.run, report.runs[shelf.run].label]));
      offer(pane.step, []);
      offerSteps(pane);
    }
    if (panes[0].step.value === panes[1].step.value && shelves.length > 1) {
      panes[1].run.selectedIndex = 1;
      offerSteps(panes[1]);
    }
  }

  function matching(pane) {
    const shelf = shelfOf(pane);
    const sought = search.value.toLowerCase();
    const holds = (text) => !sought || text.toLowerCase().includes(sought);
    const wanted = (group, answer) =>
      [ALL, answer.status].includes(status.value) && [answer.response, answer.detail, group.prompt].some(holds);
    return Object.entries(shelf.steps)
      .filter(([step]) => [ALL, step].includes(pane.step.value))
      .flatMap(([step, saved]) => saved.map((group) => ({ run: report.runs[shelf.run], step, group })))
      .map((found) => ({ ...found, answers: found.group.answers.filter((answer) => wanted(found.group, answer)) }))
      .filter((found) => found.answers.length);
  }

  function answerView(answer, groupMean) {
    const graded = answer.reward !== null;
    const facts = [
      graded ? `reward ${figure(answer.reward)}` : "no reward",
      graded && groupMean !== null && `${figure(answer.reward - groupMean, "exceptZero")} against its group`,
      answer.tests_total && `${answer.tests_passed} of ${counted(answer.tests_total, "test")}`,
      counted(answer.tokens, "token") + (answer.truncated ? ", at the limit" : ""),
    ].filter(Boolean);
    const verdict = element("span", "status", answer.status.replace("_", " "));
    if (Object.hasOwn(report.statusColours, answer.status)) coloured(verdict, report.statusColours[answer.status]);
    return element("div", "answer", [
      element("div", "controls", [verdict, ...facts.map((fact) => element("span", "quiet", fact))]),
      element("pre", "response", answer.response),
      answer.detail && element("pre", "detail", answer.detail),
    ]);
  }

  function groupView({ run, step, group, answers }) {
    const rewards = group.answers.map((answer) => answer.reward).filter((reward) => reward !== null);
    const training = split.value === "train";
    const signal = new Set(rewards).size > 1;
    const mean = training && signal ? rewards.reduce((sum, reward) => sum + reward) / rewards.length : null;
    const passed = group.answers.filter((answer) => answer.status === "passed").length;
    const outcome = `${passed} of ${group.answers.length} passed${training && !signal ? ", no signal" : ""}`;
    return element("article", "card group", [
      element("div", "spread", [
        element("h3", "", [coloured(element("span", "swatch", ""), run.colour), `${run.label}, step ${step}`]),
        element("span", "quiet", outcome),
      ]),
      element("pre", "prompt", group.prompt),
      ...answers.map((answer) => answerView(answer, mean)),
    ]);
  }

  function show(rows = GROUPS_AT_A_TIME) {
    rowsShown = rows;
    const columns = panes.map(matching);
    columns.forEach((found, index) => {
      const answers = found.reduce((sum, each) => sum + each.answers.length, 0);
      panes[index].count.textContent = `${counted(answers, "answer")} to ${counted(found.length, "prompt")}`;
    });
    const longest = Math.max(...columns.map((found) => found.length));
    const cells = Array.from({ length: Math.min(rows, longest) }, (_, row) => columns.map((found) => found[row]));
    groups.replaceChildren(...cells.flat().map((found) => (found ? groupView(found) : element("div", "vacant", ""))));
    more.hidden = longest <= rows;
  }

  offer(split, Object.entries(report.splitNames).filter(([name]) => report.shelves.some((each) => each.split === name)));
  offer(status, [[ALL, "all"], ...Object.keys(report.statusColours).map((name) => [name, name.replace("_", " ")])]);
  split.addEventListener("change", offerRuns);
  for (const pane of panes) pane.run.addEventListener("change", () => offerSteps(pane));
  for (const select of document.querySelectorAll("#answers select")) select.addEventListener("change", () => show());
  search.addEventListener("input", () => show());
  more.addEventListener("click", () => show(rowsShown + 3 * GROUPS_AT_A_TIME));
  offerRuns();
  show();
})();

// Draws the charts, and redraws them for the toolbar. Zooming one zooms all that are by step.
"use strict";

const report = JSON.parse(document.getElementById("report-data").textContent);

(() => {
  const plots = [...document.querySelectorAll(".plot")];
  const slider = document.getElementById("smoothing");
  const runBoxes = [...document.querySelectorAll(".shows-run")];
  const CONFIG = {
    responsive: true,
    displaylogo: false,
    typesetMath: false,
    showTips: false,
    doubleClick: "autosize",
    modeBarButtons: [["toImage", "autoScale2d"]],
    toImageButtonOptions: { scale: 2 },
  };
  const curves = report.charts.flatMap((chart) => chart.traces).filter((trace) => trace.smoothed);
  const stepped = report.charts.filter((chart) => chart.by_step).flatMap((chart) => chart.traces);
  const lastStep = Math.max(1, ...stepped.map((trace) => trace.plotly.x.at(-1) ?? 0));
  const wholeRun = [-0.025 * lastStep, lastStep < 2 ? 2 : 1.025 * lastStep];
  const mostPoints = Math.max(0, ...curves.map((trace) => trace.plotly.x.length));
  let zoom = null;

  // Steps on either side of a point. At the slider's end that is a fifth of the run.
  const reach = () => Math.ceil((slider.value / slider.max) ** 2 * (lastStep / 5));

  // Centred, so that a curve does not lag behind the evaluations beside it.
  function smoothed({ x, y }, steps) {
    return x.map((centre, index) => {
      let [sum, count, first] = [0, 0, index];
      while (first > 0 && x[first - 1] >= centre - steps) first--;
      for (let at = first; at < x.length && x[at] <= centre + steps; at++) {
        if (y[at] === null) continue;
        sum += y[at];
        count++;
      }
      return y[index] === null ? null : sum / count;
    });
  }

  function layoutOf(chart) {
    const axis = { gridcolor: "#eceff2", zerolinecolor: "#cfd4da", automargin: true, ticklabelstandoff: 4 };
    const steps = { title: { text: "step", standoff: 6 }, hoverformat: ",d", showgrid: false, zeroline: false };
    if (lastStep < 8) steps.dtick = 1;
    steps.range = [...(zoom ?? wholeRun)];
    return {
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: "#5a6573" },
      margin: { l: 44, r: 10, t: 14, b: 40 },
      showlegend: false,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
      hovermode: "x unified",
      hoverlabel: { namelength: -1 },
      barmode: "stack",
      // Dragging on a touch screen should scroll the page.
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
      ...chart.layout,
      xaxis: { ...axis, ...(chart.by_step ? steps : {}), ...chart.layout.xaxis },
      yaxis: { ...axis, hoverformat: ",.4~g", exponentformat: "e", fixedrange: true, ...structuredClone(chart.layout.yaxis) },
    };
  }

  function tracesOf(chart) {
    const named = new Set();
    return chart.traces
      .filter((trace) => runBoxes[trace.run].checked)
      .sort((one, other) => ("name" in one.plotly) - ("name" in other.plotly)) // Backdrops go behind every line.
      .map((trace) => {
        const drawn = { ...trace.plotly };
        if (trace.smoothed) drawn.y = smoothed(drawn, reach());
        if (drawn.legendgroup) drawn.showlegend = !named.has(drawn.legendgroup);
        named.add(drawn.legendgroup);
        return drawn;
      });
  }

  function draw() {
    const visible = report.charts.map(tracesOf);
    plots.forEach((plot, index) => (plot.parentElement.hidden = !visible[index].length));
    plots.forEach((plot, index) => {
      if (visible[index].length) Plotly.react(plot, visible[index], layoutOf(report.charts[index]), CONFIG);
    });
  }

  function showSmoothing() {
    document.getElementById("smoothing-width").textContent = reach() ? `±${reach().toLocaleString("en")} steps` : "off";
  }

  function followZoom(change) {
    if ("xaxis.range[0]" in change) zoom = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    else if (change["xaxis.autorange"]) zoom = null;
    else return;
    draw();
  }

  slider.value = mostPoints > 40 ? 6 : 0;
  slider.addEventListener("input", showSmoothing);
  for (const control of [slider, ...runBoxes]) control.addEventListener("change", draw);
  for (const box of runBoxes) box.checked = true;
  showSmoothing();
  draw();
  plots.forEach((plot, index) => report.charts[index].by_step && plot.on("plotly_relayout", followZoom));
})();

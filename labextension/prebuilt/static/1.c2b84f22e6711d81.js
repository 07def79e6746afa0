"use strict";(self.rspackChunkmpnb=self.rspackChunkmpnb||[]).push([[1],{20(n,e,t){var a=t(21),r=t.n(a),p=t(22),o=(t.n(p))()(r());o.push([n.id,`/* JupyterLab's theme, with stand-ins that suit light and dark hosts which lack it. */
.mpnb-panel,
.mpnb-widget,
.mpnb-status-item {
  --mpnb-text: var(--jp-ui-font-color1, currentColor);
  --mpnb-quiet: var(--jp-ui-font-color2, #858585);
  --mpnb-paper: var(--jp-layout-color1, transparent);
  --mpnb-shade: rgb(128 128 128 / 10%);
  --mpnb-line: var(--jp-border-color2, rgb(128 128 128 / 30%));
  --mpnb-edge: var(--jp-border-color1, rgb(128 128 128 / 60%));
  --mpnb-accent: var(--jp-brand-color1, #2a7fd4);
  --mpnb-good: var(--jp-success-color1, #3f9c45);
  --mpnb-warn: var(--jp-warn-color1, #e08200);
  --mpnb-bad: var(--jp-error-color1, #e0433c);
  --mpnb-small: 11px;
  --mpnb-code: var(--jp-code-font-family, monospace);
}

.mpnb-panel,
.mpnb-widget {
  background: var(--mpnb-paper);
  color: var(--mpnb-text);
  font: var(--jp-ui-font-size1, 13px) / 1.4 var(--jp-ui-font-family, system-ui, sans-serif);
  font-variant-numeric: tabular-nums;
}

.mpnb-widget {
  max-width: 1000px;
  border: 1px solid var(--mpnb-line);
}

:is(.mpnb-panel, .mpnb-widget) [hidden],
.mpnb-dashboard[data-frozen] .mpnb-command {
  display: none;
}

:is(.mpnb-panel, .mpnb-widget) :focus-visible {
  outline: 2px solid var(--mpnb-accent);
  outline-offset: -1px;
}

.mpnb-dashboard {
  display: flex;
  flex-direction: column;
  container-type: inline-size;
}

/* The switch stays in reach however long the lists are. */
.mpnb-top {
  flex: none;
  max-height: 70%;
  padding: 8px 10px;
  overflow-y: auto;
  border-bottom: 1px solid var(--mpnb-line);
}

.mpnb-body {
  overflow-y: auto;
}

.mpnb-widget .mpnb-body {
  max-height: 440px;
}

/* Summary */

/* Always one line, worst state first, so that the switch below never moves under the pointer. */
.mpnb-tallies {
  display: flex;
  flex-wrap: wrap;
  gap: 0 10px;
  height: 18px;
  overflow: hidden;
  line-height: 18px;
}

.mpnb-headline {
  font-size: 15px;
  font-weight: 600;
}

.mpnb-mark {
  color: var(--mpnb-state, var(--mpnb-quiet));
  font-size: var(--mpnb-small);
}

.mpnb-tally {
  font-size: 12px;
}

.mpnb-tally .mpnb-mark {
  margin-right: 3px;
}

.mpnb-dashboard [data-state="busy"] {
  --mpnb-state: var(--mpnb-good);
}

.mpnb-dashboard [data-state="stalled"] {
  --mpnb-state: var(--mpnb-warn);
}

.mpnb-dashboard [data-state="crashed"] {
  --mpnb-state: var(--mpnb-bad);
}

/* Controls */

.mpnb-actions {
  display: flex;
  flex-wrap: wrap;
  gap: 6px 16px;
  align-items: center;
  margin-top: 6px;
}

.mpnb-buttons {
  display: flex;
  gap: 6px;
}

.mpnb-button,
.mpnb-switch {
  min-height: 24px;
  background: none;
  color: inherit;
  font: inherit;
  white-space: nowrap;
  cursor: pointer;
}

.mpnb-button {
  padding: 0 10px;
  border: 1px solid var(--mpnb-edge);
  border-radius: var(--jp-border-radius, 2px);
}

.mpnb-button[aria-disabled="true"] {
  opacity: 0.45;
  cursor: default;
}

.mpnb-button:where(:hover:not([aria-disabled="true"])) {
  box-shadow: inset 0 0 0 20px var(--mpnb-shade);
}

.mpnb-link,
.mpnb-dismiss {
  border: 0;
  background: none;
  font: inherit;
  cursor: pointer;
}

.mpnb-link {
  width: 100%;
  padding: 4px 10px;
  color: var(--jp-content-link-color, var(--mpnb-accent));
  font-size: var(--mpnb-small);
  text-align: left;
}

.mpnb-dismiss {
  float: right;
  width: 24px;
  height: 24px;
  margin: -4px -6px -4px 0;
  padding: 0;
  color: var(--mpnb-quiet);
  font-size: 16px;
  line-height: 1;
}

.mpnb-dismiss:hover {
  background: var(--mpnb-shade);
}

.mpnb-primary {
  border-color: var(--mpnb-accent);
  background: var(--mpnb-accent);
  color: var(--jp-ui-inverse-font-color1, white);
}

.mpnb-switch {
  position: relative;
  padding: 0 2px 0 40px;
  border: 0;
  font-weight: 600;
}

.mpnb-switch::before,
.mpnb-switch::after {
  position: absolute;
  top: 50%;
  border-radius: 9px;
  content: "";
  translate: 0 -50%;
}

.mpnb-switch::before {
  left: 0;
  width: 32px;
  height: 18px;
  background: #8a8a8a;
}

.mpnb-switch::after {
  left: 2px;
  width: 14px;
  height: 14px;
  background: white;
  transition: left 0.12s;
}

.mpnb-switch[aria-checked="true"]::before {
  background: var(--mpnb-accent);
}

.mpnb-switch[aria-checked="true"]::after {
  left: 16px;
}

.mpnb-dashboard [aria-busy="true"] {
  opacity: 0.6;
  cursor: progress;
}

.mpnb-warning,
.mpnb-outcome {
  margin: 8px 0 0;
  padding: 4px 8px;
  border-left: 3px solid var(--mpnb-warn);
  background: var(--mpnb-shade);
  font-size: 12px;
  white-space: pre-wrap;
  overflow-wrap: anywhere;
}

.mpnb-outcome {
  border-left-color: var(--mpnb-accent);
}

.mpnb-stacks-heading {
  display: flex;
  gap: 6px;
  align-items: center;
  margin-top: 8px;
  font-size: var(--mpnb-small);
}

.mpnb-stacks-heading > :first-child {
  flex: 1;
}

.mpnb-dashboard .mpnb-report {
  max-height: 220px;
  margin: 4px 0 2px;
  padding: 6px;
  overflow: auto;
  background: var(--mpnb-shade);
  color: inherit;
  font: var(--mpnb-small) / 1.4 var(--mpnb-code);
  white-space: pre;
}

/* Sections */

.mpnb-section {
  border-bottom: 1px solid var(--mpnb-line);
}

.mpnb-section > summary {
  display: flex;
  flex-wrap: wrap;
  gap: 0 6px;
  align-items: center;
  padding: 4px 10px;
  background: var(--mpnb-shade);
  font-size: 12px;
  list-style: none;
  white-space: nowrap;
  cursor: pointer;
}

.mpnb-section > summary::-webkit-details-marker {
  display: none;
}

.mpnb-section > summary::before {
  flex: none;
  width: 8px;
  height: 8px;
  background: var(--mpnb-quiet);
  clip-path: polygon(25% 0, 80% 50%, 25% 100%);
  content: "";
}

.mpnb-section[open] > summary::before {
  rotate: 90deg;
}

.mpnb-section-title {
  max-width: calc(100% - 14px);
  overflow: hidden;
  font-weight: 600;
  text-overflow: ellipsis;
}

.mpnb-section-detail {
  margin-left: auto;
}

.mpnb-list {
  margin: 0;
  padding: 0;
  list-style: none;
}

.mpnb-list > * + * {
  border-top: 1px solid var(--mpnb-shade);
}

.mpnb-section-detail,
.mpnb-footnote,
.mpnb-footer,
.mpnb-finding-time,
.mpnb-job-place,
.mpnb-slowest-title,
.mpnb-tensors-cut,
.mpnb-plot-label,
.mpnb-tensor-layout,
.mpnb-tensor-size,
.mpnb-tensor-manner {
  color: var(--mpnb-quiet);
  font-size: var(--mpnb-small);
}

.mpnb-footnote,
.mpnb-footer {
  margin: 0;
  padding: 5px 10px;
}

.mpnb-empty {
  padding: 20px 16px;
  text-align: center;
  overflow-wrap: anywhere;
}

.mpnb-empty h3 {
  margin: 0;
  font-size: inherit;
  font-weight: 600;
}

.mpnb-empty p {
  margin: 6px 0 10px;
  color: var(--mpnb-quiet);
}

/* Findings */

/* Many findings must not push the jobs out of sight. */
.mpnb-findings .mpnb-list {
  max-height: 300px;
  overflow-y: auto;
}

.mpnb-finding {
  padding: 6px 10px 6px 7px;
  border-left: 3px solid var(--mpnb-warn);
  font-size: 12px;
}

.mpnb-past-findings .mpnb-finding {
  border-left-color: var(--mpnb-edge);
}

.mpnb-finding-heading {
  display: flex;
  gap: 4px;
  align-items: baseline;
}

.mpnb-finding-time {
  white-space: nowrap;
}

.mpnb-finding-code {
  flex: 1;
  font-weight: 600;
}

.mpnb-finding-code::first-letter {
  text-transform: uppercase;
}

.mpnb-dashboard :is(.mpnb-finding, .mpnb-crash) p {
  margin: 2px 0 0;
  white-space: pre-wrap;
  overflow-wrap: anywhere;
}

/* Crash reports */

.mpnb-dashboard :is(.mpnb-finding-frames, .mpnb-crash code):not([hidden]) {
  display: block;
  margin-top: 2px;
  padding: 2px 4px;
  background: var(--mpnb-shade);
  font: var(--mpnb-small) / 1.4 var(--mpnb-code);
  white-space: pre-wrap;
  overflow-wrap: anywhere;
}

.mpnb-crash-cause::first-letter {
  text-transform: uppercase;
}

.mpnb-crash-stack {
  position: relative;
  margin-top: 4px;
}

.mpnb-crash-stack summary {
  width: fit-content;
  line-height: 24px;
  cursor: pointer;
}

.mpnb-crash-stack .mpnb-button {
  position: absolute;
  top: 0;
  right: 0;
}

/* Jobs */

.mpnb-job > summary {
  row-gap: 3px;
  padding-block: 6px;
}

.mpnb-job .mpnb-section-title {
  flex: 1;
  font-family: var(--mpnb-code);
}

.mpnb-job[data-job-state="running"] .mpnb-section-detail {
  color: inherit;
  font-size: 12px;
}

.mpnb-bar {
  display: flex;
  width: 100%;
  height: 6px;
  overflow: hidden;
  background: rgb(128 128 128 / 25%);
}

/* The total is not known. */
.mpnb-bar[data-endless] {
  background: repeating-linear-gradient(-45deg, rgb(128 128 128 / 40%) 0 4px, transparent 0 8px);
}

.mpnb-bar-done {
  background: var(--mpnb-accent);
}

.mpnb-bar-failed {
  flex: none;
  min-width: 3px;
  background: var(--mpnb-bad);
}

.mpnb-job:not([data-job-state="running"]) .mpnb-bar {
  height: 3px;
}

.mpnb-job:not([data-job-state="running"]) .mpnb-bar-done {
  background: var(--mpnb-quiet);
}

.mpnb-job-facts,
.mpnb-job-waiting {
  width: 100%;
  font-size: var(--mpnb-small);
  white-space: normal;
}

.mpnb-job-facts {
  display: flex;
  flex-wrap: wrap;
  gap: 2px 8px;
  align-items: baseline;
}

.mpnb-job-pace {
  margin-left: auto;
}

.mpnb-job-failures {
  font-weight: 600;
}

.mpnb-job-failures::before {
  margin-right: 3px;
  color: var(--mpnb-bad);
  content: "✕" / "";
}

.mpnb-job-in-kernel {
  padding: 0 5px;
  border: 1px solid var(--mpnb-accent);
  border-radius: 8px;
}

.mpnb-job-stop {
  margin: 2px 10px 6px 24px;
  font-size: 12px;
}

.mpnb-slowest {
  max-width: 320px;
  padding: 4px 10px 4px 24px;
  font-size: var(--mpnb-small);
}

.mpnb-slow-sample {
  display: flex;
  gap: 8px;
  justify-content: space-between;
  overflow-wrap: anywhere;
}

.mpnb-slow-sample > :last-child {
  white-space: nowrap;
}

.mpnb-strip {
  grid-area: strip;
  align-self: center;
  margin: 2px 0;
  background: var(--mpnb-shade);
}

.mpnb-strip svg {
  display: block;
  width: 100%;
  height: 12px;
  overflow: visible;
}

.mpnb-strip path {
  vector-effect: non-scaling-stroke;
}

.mpnb-span-done {
  fill: var(--mpnb-accent);
  stroke: var(--mpnb-paper);
  stroke-width: 0.7px;
}

.mpnb-span-running {
  fill: var(--mpnb-state, var(--mpnb-good));
  fill-opacity: 0.35;
  stroke: var(--mpnb-state, var(--mpnb-good));
}

.mpnb-span-failed {
  fill: var(--mpnb-bad);
}

/* Rows out of sight are not laid out, which is what keeps a thousand of them smooth. */
.mpnb-worker,
.mpnb-tensor {
  content-visibility: auto;
  contain-intrinsic-block-size: auto 48px;
}

/* Workers */

.mpnb-worker {
  display: grid;
  grid-template-areas:
    "mark name state"
    ". work work"
    ". strip strip"
    ". usage usage"
    "report report report";
  grid-template-columns: 14px minmax(0, 1fr) auto;
  align-items: baseline;
  padding: 4px 10px;
  font-size: 12px;
}

.mpnb-worker .mpnb-mark {
  grid-area: mark;
}

.mpnb-worker .mpnb-crash {
  grid-area: report;
  min-width: 0;
  padding-left: 14px;
}

.mpnb-worker-name,
.mpnb-task-head {
  overflow: hidden;
  text-overflow: ellipsis;
  white-space: nowrap;
}

.mpnb-worker-name {
  grid-area: name;
}

.mpnb-worker-state {
  grid-area: state;
  max-width: 120px;
  padding-left: 8px;
  text-align: right;
  overflow-wrap: anywhere;
}

.mpnb-worker:is([data-state="stalled"], [data-state="crashed"]) {
  background: color-mix(in srgb, var(--mpnb-state) 10%, transparent);
}

.mpnb-worker:is([data-state="stalled"], [data-state="crashed"]) .mpnb-worker-state {
  font-weight: 600;
}

.mpnb-work {
  display: flex;
  grid-area: work;
  gap: 8px;
  align-items: center;
  justify-content: space-between;
  min-width: 0;
  height: 20px;
}

.mpnb-work .mpnb-button {
  min-height: 20px;
  padding: 0 6px;
  font-size: var(--mpnb-small);
}

.mpnb-worker-task {
  display: flex;
  min-width: 0;
  overflow: hidden;
  font: var(--mpnb-small) / 1.5 var(--mpnb-code);
}

/* The head gives way first, so a long input is cut in its middle. */
.mpnb-worker-task .mpnb-task-head,
.mpnb-task-tail {
  white-space: pre;
}

.mpnb-task-tail {
  flex: none;
}

.mpnb-worker-hint {
  grid-column: 2 / -1;
  font-size: var(--mpnb-small);
}

.mpnb-usage {
  display: grid;
  grid-area: usage;
  grid-template-columns: 1fr 1.15fr;
  gap: 0 8px;
  font-size: var(--mpnb-small);
  white-space: nowrap;
}

.mpnb-plot {
  display: flex;
  gap: 4px;
  align-items: baseline;
}

.mpnb-plot svg {
  flex: 1;
  width: 0;
  height: 11px;
  overflow: visible;
  background: var(--mpnb-shade);
  translate: 0 1px;
}

.mpnb-plot polygon {
  fill: var(--mpnb-accent);
  opacity: 0.25;
}

.mpnb-plot polyline {
  fill: none;
  stroke: var(--mpnb-accent);
  vector-effect: non-scaling-stroke;
}

.mpnb-plot-figure {
  min-width: 4.6ch;
  text-align: right;
}

.mpnb-plot[data-quantity="memory"] .mpnb-plot-figure {
  min-width: 6.2ch;
}

/* Tensors */

.mpnb-filter {
  box-sizing: border-box;
  width: calc(100% - 20px);
  margin: 6px 10px 4px;
  padding: 3px 6px;
  border: 1px solid var(--mpnb-edge);
  border-radius: var(--jp-border-radius, 2px);
  background: none;
  color: inherit;
  font: inherit;
  font-size: 12px;
}

.mpnb-owner {
  border-bottom: 0;
}

.mpnb-owner > summary {
  background: none;
}

.mpnb-owner .mpnb-section-title {
  font-family: var(--mpnb-code);
}

.mpnb-tensors-cut {
  width: 100%;
  padding-left: 14px;
  white-space: normal;
}

.mpnb-tensor {
  display: grid;
  gap: 0 8px;
  align-items: baseline;
  padding: 4px 10px 4px 24px;
  font-size: var(--mpnb-small);
  overflow-wrap: anywhere;
}

.mpnb-tensor-path {
  font-family: var(--mpnb-code);
}

.mpnb-tensor-line {
  display: flex;
  flex-wrap: wrap;
  gap: 0 8px;
  justify-content: space-between;
}

/* With room, a row is one line of a table. */
@container (min-width: 700px) {
  .mpnb-summary {
    display: flex;
    gap: 12px;
    align-items: center;
  }

  .mpnb-worker {
    grid-template-areas:
      "mark name state work usage"
      ". strip strip strip strip"
      "report report report report report";
    grid-template-columns: 14px minmax(0, 2fr) 120px minmax(0, 4fr) 270px;
    contain-intrinsic-block-size: auto 18px;
  }

  .mpnb-worker-state {
    text-align: left;
  }

  .mpnb-usage {
    padding-left: 16px;
  }

  .mpnb-tensor {
    grid-template-columns: 7fr 2.5fr 2fr 2.8fr 3.4fr;
    contain-intrinsic-block-size: auto 16px;
  }

  .mpnb-tensor-line {
    display: contents;
  }
}

@media (forced-colors: active) {
  .mpnb-bar {
    forced-color-adjust: none;
  }

  .mpnb-switch::before,
  .mpnb-switch::after {
    outline: 1px solid;
  }
}
`,""]),t.d(e,{},{A:o})},23(n,e,t){var a=t(21),r=t.n(a),p=t(22),o=(t.n(p))()(r());o.push([n.id,`.mpnb-panel {
  display: flex;
  flex-direction: column;
  min-width: var(--jp-sidebar-min-width, 250px);
  height: 100%;
}

.mpnb-panel-heading {
  display: flex;
  flex-wrap: wrap;
  gap: 0 12px;
  align-items: baseline;
  justify-content: space-between;
  padding: 8px 10px;
  border-bottom: 1px solid var(--mpnb-line);
}

.mpnb-panel-heading h2 {
  margin: 0;
  font-size: var(--mpnb-small);
  font-weight: 600;
  letter-spacing: 1px;
  text-transform: uppercase;
}

.mpnb-panel-kernel {
  font-size: var(--mpnb-small);
  overflow-wrap: anywhere;
}

.mpnb-panel .mpnb-content {
  flex: 1;
  min-height: 0;
}

.mpnb-panel .mpnb-dashboard {
  height: 100%;
}

.mpnb-saved .mpnb-saved-table {
  margin: 0;
  padding: 0 10px 8px;
  overflow-x: auto;
  font: 12px / 1.4 var(--mpnb-code);
  white-space: pre;
}

.mpnb-load-outcome {
  white-space: pre-wrap;
}

.mpnb-status-item {
  display: flex;
  gap: 4px;
  align-items: center;
  height: var(--jp-statusbar-height, 24px);
  padding: 0 5px;
  border: 0;
  background: none;
  color: var(--jp-ui-font-color1);
  font: var(--jp-ui-font-size1) var(--jp-ui-font-family);
  white-space: nowrap;
  cursor: pointer;
}

.mpnb-status-job {
  display: flex;
  gap: 6px;
  align-items: center;
  margin-left: 8px;
}

.mpnb-status-function {
  max-width: 20ch;
  overflow: hidden;
  text-overflow: ellipsis;
}

.mpnb-status-job .mpnb-bar {
  width: 60px;
}

.mpnb-status-item[hidden],
.mpnb-status-item [hidden] {
  display: none;
}

.mpnb-status-item:hover {
  background: var(--jp-layout-color3);
}

.mpnb-status-item svg {
  display: block;
  width: 14px;
}
`,""]),t.d(e,{},{A:o})},22(n){n.exports=function(n){var e=[];return e.toString=function(){return this.map(function(e){var t="",a=void 0!==e[5];return e[4]&&(t+="@supports (".concat(e[4],") {")),e[2]&&(t+="@media ".concat(e[2]," {")),a&&(t+="@layer".concat(e[5].length>0?" ".concat(e[5]):""," {")),t+=n(e),a&&(t+="}"),e[2]&&(t+="}"),e[4]&&(t+="}"),t}).join("")},e.i=function(n,t,a,r,p){"string"==typeof n&&(n=[[null,n,void 0]]);var o={};if(a)for(var i=0;i<this.length;i++){var s=this[i][0];null!=s&&(o[s]=!0)}for(var m=0;m<n.length;m++){var b=[].concat(n[m]);a&&o[b[0]]||(void 0!==p&&(void 0===b[5]||(b[1]="@layer".concat(b[5].length>0?" ".concat(b[5]):""," {").concat(b[1],"}")),b[5]=p),t&&(b[2]&&(b[1]="@media ".concat(b[2]," {").concat(b[1],"}")),b[2]=t),r&&(b[4]?(b[1]="@supports (".concat(b[4],") {").concat(b[1],"}"),b[4]=r):b[4]="".concat(r)),e.push(b))}},e}},21(n){n.exports=function(n){return n[1]}},14(n){var e=[];function t(n){for(var t=-1,a=0;a<e.length;a++)if(e[a].identifier===n){t=a;break}return t}function a(n,a){for(var r={},p=[],o=0;o<n.length;o++){var i=n[o],s=a.base?i[0]+a.base:i[0],m=r[s]||0,b="".concat(s," ").concat(m);r[s]=m+1;var l=t(b),d={css:i[1],media:i[2],sourceMap:i[3],supports:i[4],layer:i[5]};if(-1!==l)e[l].references++,e[l].updater(d);else{var c=function(n,e){var t=e.domAPI(e);return t.update(n),function(e){e?(e.css!==n.css||e.media!==n.media||e.sourceMap!==n.sourceMap||e.supports!==n.supports||e.layer!==n.layer)&&t.update(n=e):t.remove()}}(d,a);a.byIndex=o,e.splice(o,0,{identifier:b,updater:c,references:1})}p.push(b)}return p}n.exports=function(n,r){var p=a(n=n||[],r=r||{});return function(n){n=n||[];for(var o=0;o<p.length;o++){var i=t(p[o]);e[i].references--}for(var s=a(n,r),m=0;m<p.length;m++){var b=t(p[m]);0===e[b].references&&(e[b].updater(),e.splice(b,1))}p=s}}},16(n){var e={};n.exports=function(n,t){var a=function(n){if(void 0===e[n]){var t=document.querySelector(n);if(window.HTMLIFrameElement&&t instanceof window.HTMLIFrameElement)try{t=t.contentDocument.head}catch(n){t=null}e[n]=t}return e[n]}(n);if(!a)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");a.appendChild(t)}},18(n){n.exports=function(n){var e=document.createElement("style");return n.setAttributes(e,n.attributes),n.insert(e,n.options),e}},17(n,e,t){n.exports=function(n){var e=t.nc;e&&n.setAttribute("nonce",e)}},15(n){n.exports=function(n){if("u"<typeof document)return{update:function(){},remove:function(){}};var e=n.insertStyleElement(n);return{update:function(t){var a,r,p;a="",t.supports&&(a+="@supports (".concat(t.supports,") {")),t.media&&(a+="@media ".concat(t.media," {")),(r=void 0!==t.layer)&&(a+="@layer".concat(t.layer.length>0?" ".concat(t.layer):""," {")),a+=t.css,r&&(a+="}"),t.media&&(a+="}"),t.supports&&(a+="}"),(p=t.sourceMap)&&"u">typeof btoa&&(a+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(p))))," */")),n.styleTagTransform(a,e,n.options)},remove:function(){var n;null===(n=e).parentNode||n.parentNode.removeChild(n)}}}},19(n){n.exports=function(n,e){if(e.styleSheet)e.styleSheet.cssText=n;else{for(;e.firstChild;)e.removeChild(e.firstChild);e.appendChild(document.createTextNode(n))}}},13(n,e,t){var a=t(14),r=t.n(a),p=t(15),o=t.n(p),i=t(16),s=t.n(i),m=t(17),b=t.n(m),l=t(18),d=t.n(l),c=t(19),f=t.n(c),h=t(20),g={};g.styleTagTransform=f(),g.setAttributes=b(),g.insert=s().bind(null,"head"),g.domAPI=o(),g.insertStyleElement=d(),r()(h.A,g),h.A&&h.A.locals&&h.A.locals;var u=t(23),x={};x.styleTagTransform=f(),x.setAttributes=b(),x.insert=s().bind(null,"head"),x.domAPI=o(),x.insertStyleElement=d(),r()(u.A,x),u.A&&u.A.locals&&u.A.locals}}]);
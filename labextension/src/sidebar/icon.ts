import { LabIcon } from '@jupyterlab/ui-components';

/** One process above three. */
export const workersIcon = new LabIcon({
  name: 'mpnb:workers',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3 jp-icon-selectable" fill="#616161"
      d="M8 2h8v6h-3v3h8v5h2v6h-6v-6h2v-3h-6v3h2v6H9v-6h2v-3H5v3h2v6H1v-6h2v-5h8V8H8z"/>
  </svg>`,
});
